"""The command line, for tests of doctor's verdicts. Links and storage are measured, but the CPU's speed is given.

The step and the loader still run. The ranks import this file too, so they get the same figures.
"""

from fastload import cli
from fastload.diagnosis import measurements
from fastload.loader.pipeline import throughput

measure_step, measure_loader = measurements.measure_step, throughput.measure


def step_of_known_speed(*arguments):
    step = measure_step(*arguments)
    return step._replace(fixed_s=0.01, per_image_s=0.005, node_speeds=(1.0,) * len(step.node_speeds))


measurements.measure_step = step_of_known_speed
throughput.measure = lambda *arguments, **options: measure_loader(*arguments, **options) | {"images_per_s": 5000.0}

if __name__ == "__main__":
    cli.main()
