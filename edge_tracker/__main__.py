from edge_tracker.cli import main

main()
