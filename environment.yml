# From the root of a checkout:
#   micromamba create -f environment.yml && micromamba run -n llamalab llamalab lab
name: llamalab
channels:
  - conda-forge
dependencies:
  - python=3.12
  - anywidget>=0.9.18
  - cloudpickle>=3
  - filelock>=3.15
  - gguf>=0.17.1
  - huggingface_hub>=1.20
  - ipykernel>=6.17
  - ipywidgets>=7.7
  - jinja2>=3.1.6
  - jupyter_client>=7.4
  - jupyterlab>=4.2
  - llguidance>=1.7
  - loky>=3.5
  - matplotlib-base>=3.8
  - ml_dtypes>=0.5
  - nbclient>=0.10
  - numba>=0.61
  - numpy>=2.0
  - pillow>=10
  - platformdirs>=4
  - psutil>=5.9
  - regex>=2024.4.16
  - safetensors>=0.5
  - tqdm>=4.66
  - pip
  - pip:
      - .
