from bridge._cli import main

main()
