"""The warm pool: started Python kernels that wait for a launch to claim them."""
