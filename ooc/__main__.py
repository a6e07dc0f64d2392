from ooc.cli.main import main

main()
