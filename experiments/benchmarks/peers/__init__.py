"""The engines that benchmarks compare mirjax with."""
