# The peers in R. Each task prints its seconds, without R's start, and then its result.
arguments <- commandArgs(trailingOnly = TRUE)
get_numeric_argument <- function(i) as.numeric(arguments[i + 1])

print_timed_result <- function(run_task) {
  start <- Sys.time()
  result <- run_task()
  cat("\n", as.numeric(Sys.time() - start, units = "secs"), format(result, digits = 15), "\n")
}

time_simulation <- function(design, reps, generate, analyse, summarise) {
  loadNamespace("SimDesign")
  print_timed_result(function() {
    SimDesign::runSimulation(design, reps, generate, analyse, summarise,
      save = FALSE, progress = FALSE, verbose = FALSE, store_results = FALSE
    )$result
  })
}

tasks <- list(
  binomial_study = function() {
    time_simulation(
      SimDesign::createDesign(p = 1:9 / 10), 2000,
      function(condition, fixed_objects) rbinom(1, 10, condition$p),
      function(condition, dat, fixed_objects) c(mle = dat / 10, bayes = (dat + 1) / 12),
      function(condition, results, fixed_objects) {
        c(bias = mean(results$mle) - condition$p, variance = var(results$mle), result = mean((results$bayes - condition$p)^2))
      }
    )
  },
  regression_study = function() {
    time_simulation(
      SimDesign::createDesign(n = 100), 2000,
      function(condition, fixed_objects) {
        x <- cbind(1, rnorm(100, sd = 3), rnorm(100))
        list(x = x, y = drop(x %*% c(2, 2, 4)) + rnorm(100))
      },
      function(condition, dat, fixed_objects) {
        x <- dat$x
        y <- dat$y
        row_indices <- matrix(sample.int(100, 99900, TRUE), 100)
        draws <- matrix(0, 999, 3)
        for (d in 1:999) {
          i <- row_indices[, d]
          draws[d, ] <- .lm.fit(x[i, ], y[i])$coefficients
        }
        limits <- apply(draws, 2, quantile, c(0.025, 0.975))
        c(covered = limits[1, 2] <= 2 && 2 <= limits[2, 2])
      },
      function(condition, results, fixed_objects) c(result = mean(unlist(results)))
    )
  },
  trivial_study = function() {
    time_simulation(
      SimDesign::createDesign(n = c(10, 100)), get_numeric_argument(1),
      function(condition, fixed_objects) rnorm(condition$n, 1),
      function(condition, dat, fixed_objects) c(estimate = mean(dat)),
      function(condition, results, fixed_objects) c(result = mean(unlist(results)) - 1)
    )
  },
  coverage = function() {
    library(binom)
    print_timed_result(function() {
      coverage_table <- binom.coverage(1:999 / 1000, get_numeric_argument(1), method = arguments[3])
      coverage_table$coverage[order(coverage_table$p)]
    })
  },
  boot = function() {
    library(boot)
    data <- read.csv("data.csv")
    x <- model.matrix(y ~ ., data)
    print_timed_result(function() {
      draws <- boot(cbind(x, data$y), function(d, i) .lm.fit(x[i, ], data$y[i])$coefficients, get_numeric_argument(1))$t
      apply(draws, 2, quantile, c(0.025, 0.975))
    })
  },
  lmer = function() {
    suppressMessages(library(lmerTest))
    data <- read.csv("data.csv")
    print_timed_result(function() {
      table <- coef(summary(lmer(as.formula(arguments[2]), data)))
      margin <- qt(0.975, table[, "df"]) * table[, "Std. Error"]
      c(table[, "Estimate"] - margin, table[, "Estimate"] + margin)
    })
  },
  risk_difference = function() {
    suppressMessages(library(marginaleffects))
    loadNamespace("sandwich")
    data <- read.csv("data.csv")
    print_timed_result(function() {
      fit <- glm(as.formula(arguments[2]), binomial, data)
      effect <- avg_comparisons(fit, variables = "arm", vcov = "HC3")
      c(effect$conf.low, effect$conf.high)
    })
  },
  logistf = function() {
    library(logistf)
    data <- read.csv("data.csv")
    print_timed_result(function() {
      fit <- logistf(y ~ x + factor(g), data)
      c(fit$ci.lower, fit$ci.upper)
    })
  },
  sandwich = function() {
    library(sandwich)
    data <- read.csv("data.csv")
    print_timed_result(function() sqrt(diag(vcovHC(lm(y ~ ., data), arguments[2]))))
  }
)

tasks[[arguments[1]]]()
