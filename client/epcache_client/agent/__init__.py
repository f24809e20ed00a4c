"""An agent lends the devices of its machine to a server, which has it compile and run models."""
