from fastpart.cli import main

main()
