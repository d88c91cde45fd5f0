from mixmatrix.cli.main import main

main()
