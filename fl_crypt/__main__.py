from fl_crypt.cli.main import main

main()
