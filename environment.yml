name: perfkit
channels:
  - conda-forge
dependencies:
  - python=3.12
  - make
  - pip
  # numba-cuda comes from pip with the rest: conda-forge's can be many releases behind.
  - pip:
      - -e .[dev,cu13]
