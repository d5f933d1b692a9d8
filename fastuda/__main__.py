from fastuda.cli import main

main()
