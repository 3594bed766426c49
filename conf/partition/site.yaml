# @package _global_
# Each site is one client: a directory in data.path, or a value in a table's site column.
partition:
  _target_: fl_crypt.data.shards.BySite
data:
  source:
    sites: true
federation:
  clients: ${site_count:${data},${code_dirs}}
