# With four registers, and positions resized as in the released models that have them.
preset: vitg14
model: {registers: 4, position_offset: 0.0, position_antialias: true}
