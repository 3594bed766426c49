_target_: fl_crypt.runtimes.multiprocess.Multiprocess
port: null # of the SuperLink; null takes a free one
