from rayward.cli.main import main

main()
