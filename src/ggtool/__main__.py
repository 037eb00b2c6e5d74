from ggtool.cli.app import main

main()
