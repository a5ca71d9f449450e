from anycastd.cli import main

main(prog_name="anycastd")
