from simplicity_jax._src.cli.main import main

main()
