from torchgauge.cli import main

main()
