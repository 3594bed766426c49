_target_: fl_crypt.runtimes.remote.Remote
address: ??? # HOST:PORT of the SuperLink
root_certificates: null # its CA certificate; null trusts the system's
token_file: null # a copy of the server's token; null for a SuperLink that asks for none
simulation: null # Flower's --federation-config, for a SuperLink started with --simulation
