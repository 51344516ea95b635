from attn8.cli import main

main()
