import jax

# Before any test touches a device. Accelerators, where present, stay the default backend.
jax.config.update("jax_num_cpu_devices", 8)
# The tests' programs are tiny, so compiling them takes longer than running them.
jax.config.update("jax_disable_most_optimizations", True)
