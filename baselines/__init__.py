"""These encoders are not in the paper's method: COVID-GMIC, the comparison model of Table 4, and hub models."""
