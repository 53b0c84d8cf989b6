# Writes data.csv and coefficients.tsv, with the coefficients of lm for each formula in the latter.
# Run it in this directory: Rscript fit_formulas.R. The stored figures are from R 4.5.3.
library(splines)
set.seed(1)
n <- 48
d <- data.frame(
  x = round(runif(n, 1, 9), 1), z = round(rnorm(n), 2), w = round(runif(n, 1, 9)),
  k = sample(4, n, TRUE), b = rbinom(n, 1, 0.5), flag = runif(n) < 0.5,
  g = rep(c("b", "a", "c"), length.out = n), e = sample(c("a", "c", "d"), n, TRUE),
  h = rep(c("v", "u"), each = n / 2), m = sample(c("p", "q", NA), n, TRUE, c(0.4, 0.4, 0.2))
)
d$y <- round(2 + d$x + d$z + rnorm(n), 2)
d$w[c(which.max(d$x), sample(n, 7))] <- NA
write.csv(d, "data.csv", row.names = FALSE, quote = FALSE)
formulas <- sub("\t.*", "", readLines("coefficients.tsv"))
fit_formula <- function(text) paste(signif(coef(lm(as.formula(text), d)), 9), collapse = " ")
writeLines(paste(formulas, sapply(formulas, fit_formula), sep = "\t"), "coefficients.tsv")
