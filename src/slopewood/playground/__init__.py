"""An interactive lecture on boosting. `launch` serves it, and `widgets` puts it in Jupyter."""
