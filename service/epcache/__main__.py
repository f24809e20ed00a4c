from epcache.cli.app import main

main()
