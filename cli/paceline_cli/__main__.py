from paceline_cli.main import main

main()
