from birchdb.cli.main import main

main()
