app_name: colo
header: colo trains a PyTorch or Hugging Face model on a mesh of devices, and gets the numbers that one device would get.
footer: Hydra's own flags are listed by --hydra-help.
template: |
  ${hydra.help.header}

  Usage: colo-train [-m] [--cfg job] [--config-dir FOLDER] [GROUP=OPTION ...] [KEY=VALUE ...]
  In a checkout, `python train.py` is the same program.

    colo-train mesh=2x4 precision=bf16                        train on 8 ranks
    colo-train model=hf model.name=FOLDER data.path=FILE      your own model and data
    colo-train mode=data data.path=FILE                       print a few rows with their targets marked
    colo-train mode=plan mesh=2x4 cluster=h100                print the plan, and start no ranks
    colo-train -m mesh=1x1,2x1 optim.lr=1e-3,1e-4             sweep

  == Groups ==
  mesh: any N, AxB or AxBxC
  $APP_CONFIG_GROUPS
  == Keys ==
  $CONFIG
  ${hydra.help.footer}
