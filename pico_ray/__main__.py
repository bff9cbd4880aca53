from pico_ray.cli import main

main()
