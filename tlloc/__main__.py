from tlloc.cli import main

main()
