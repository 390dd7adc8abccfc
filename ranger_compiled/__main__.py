from ranger_compiled.explain.cli import main

main()
