# A site profile: copy it to ~/.config/hopt/site.yaml. It accepts the keys of a study file's `cluster` block.
partition: main
account: my-project
modules: [cuda]
omit: [mem]  # sbatch options that this site rejects
