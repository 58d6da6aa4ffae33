"""One file for each framework. It reads its configs, builds its command, and translates its workload to maxtrn."""
