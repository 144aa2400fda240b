seed_everything: 0
data:
  month: 1
optimizer:
  class_path: torch.optim.AdamW
  init_args:
    lr: 0.005
trainer:
  max_epochs: 5
  enable_progress_bar: false
  log_every_n_steps: 5
  callbacks:
    - class_path: lightning_amnesia.AmnesiacCallback
      init_args:
        path: amnesia
        sample_ids: loan_id
        groups: customer
        skip_forgotten: true
        model_name: Credit default model
        controller: Example Bank
