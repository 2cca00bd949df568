"""Forecasts the next number of a series.

pimm train config.py
"""

seed = 0
epoch = 60
num_worker = 0
model = dict(type="Forecaster")
data = dict(train=dict(type="Ramps"))
optimizer = dict(type="Adam", lr=0.1)
