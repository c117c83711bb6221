"""Reads commands, configs and scripts into the job that they describe, and lints that job.

Other packages use `lint`, `recognise`, `commands` and `rules.environment`. A launch passes through
the rest in this order:

    inputs      finds the files, and `text` keeps the place of every character in them
    project     judges whether a file that is not here is absent
    manifests/  reads Kubernetes manifests and SkyPilot tasks, down to their commands
    shell/      follows job scripts to the commands that they run
    commands/   says what each command starts, as a `Launch`
    configs/    reads accelerate configs, DeepSpeed configs and hostfiles
    python/     follows training scripts
    assembly    puts those together as a `JobSpec`
    rules/      finds the problems of each job
    reporting   decides which of them are reported, and how seriously
    linter      runs all of this, and turns the problems into findings
"""
