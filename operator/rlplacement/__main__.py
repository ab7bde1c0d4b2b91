from rlplacement.cli import main

main()
