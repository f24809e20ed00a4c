"""The epcache server and command. These modules are private: use the command or the HTTP API."""
