from transom_cli.main import main

main()
