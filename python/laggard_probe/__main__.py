from laggard_probe.host import main

main()
