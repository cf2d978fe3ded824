"""What will limit scaling, and the fix: probes of the machine, measurements, and a model of the step."""
