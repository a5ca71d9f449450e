from netns_lab.cli import main

main(prog_name="anycast-lab")
