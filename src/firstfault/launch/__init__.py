"""Commands, configs and scripts: the job that they describe, and the lint rules over it.

Other packages come in through `lint`, `command` (which gives a `description.Launch`) and
`recognise`. `text` keeps the place of every character, and `options` reads flags. In the order
in which a launch passes through them:

    inputs/     finds the texts
    shell/      follows job scripts to their commands
    launchers/  says what each command starts
    formats/    reads configs and hostfiles
    script/     follows training scripts
    jobs/       puts those together
    rules/      judges each job
    findings/   filters and words what they find
"""
