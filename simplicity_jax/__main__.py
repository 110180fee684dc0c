from simplicity_jax.cli import main

main()
