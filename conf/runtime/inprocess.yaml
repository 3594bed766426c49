_target_: fl_crypt.runtimes.inprocess.InProcess
workers: null # processes that train at once; null chooses from the run's size and the machine
cohort_size: null # clients that train as one batched computation, or auto; null sends messages
