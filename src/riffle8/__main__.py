from riffle8.cli import main

main()
