"""Public-key encryption of files (sealing), and the keystore of each party's secrets."""
