name: Set up
description: Install Python, restore the download cache, and allow the local cluster to create its namespaces.
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v7
      with:
        python-version-file: .python-version
    - uses: actions/cache@v5
      with:
        path: |
          ~/.cache/rayward/downloads
          ~/.cache/rayward/programs
        key: programs-${{ github.job }}-${{ hashFiles('src/rayward/local/**', 'tests/harness/clusters.py') }}
    - shell: bash
      run: |
        sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
        sudo modprobe -a br_netfilter nf_tables
