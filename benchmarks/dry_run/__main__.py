from benchmarks.dry_run.command import main

raise SystemExit(main())
