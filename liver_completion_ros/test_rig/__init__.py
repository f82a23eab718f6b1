"""Both nodes as real processes, fed by a simulated camera over DDS: for the demo, the benchmarks and the tests."""
