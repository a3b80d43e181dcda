from kvgrid.cli import main

main()
