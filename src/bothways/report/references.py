"""The works that reports cite, and each method's name in prose."""

_WORKS = """
Agresti and Coull 1998 | Agresti, A. and Coull, B. A. (1998). Approximate is better than "exact" for interval estimation of binomial proportions. The American Statistician 52, 119–126.
Bell and McCaffrey 2002 | Bell, R. M. and McCaffrey, D. F. (2002). Bias reduction in standard errors for linear regression with multi-stage samples. Survey Methodology 28, 169–181.
Blaker 2000 | Blaker, H. (2000). Confidence curves and improved exact confidence intervals for discrete distributions. Canadian Journal of Statistics 28, 783–798.
Brown et al. 2001 | Brown, L. D., Cai, T. T. and DasGupta, A. (2001). Interval estimation for a binomial proportion. Statistical Science 16, 101–133.
Cameron et al. 2008 | Cameron, A. C., Gelbach, J. B. and Miller, D. L. (2008). Bootstrap-based improvements for inference with clustered errors. Review of Economics and Statistics 90, 414–427.
Cameron et al. 2011 | Cameron, A. C., Gelbach, J. B. and Miller, D. L. (2011). Robust inference with multiway clustering. Journal of Business & Economic Statistics 29, 238–249.
Clopper and Pearson 1934 | Clopper, C. J. and Pearson, E. S. (1934). The use of confidence or fiducial limits illustrated in the case of the binomial. Biometrika 26, 404–413.
Efron 1979 | Efron, B. (1979). Bootstrap methods: another look at the jackknife. Annals of Statistics 7, 1–26.
Efron 1987 | Efron, B. (1987). Better bootstrap confidence intervals. Journal of the American Statistical Association 82, 171–185.
Firth 1993 | Firth, D. (1993). Bias reduction of maximum likelihood estimates. Biometrika 80, 27–38.
Garwood 1936 | Garwood, F. (1936). Fiducial limits for the Poisson distribution. Biometrika 28, 437–442.
Hansen 2026 | Hansen, B. E. (2026). Jackknife standard errors for clustered regression. Review of Economic Studies. doi:10.1093/restud/rdag050.
Heinze and Schemper 2002 | Heinze, G. and Schemper, M. (2002). A solution to the problem of separation in logistic regression. Statistics in Medicine 21, 2409–2419.
Hesterberg 2015 | Hesterberg, T. C. (2015). What teachers should know about the bootstrap: resampling in the undergraduate statistics curriculum. The American Statistician 69, 371–386.
Huber 1964 | Huber, P. J. (1964). Robust estimation of a location parameter. Annals of Mathematical Statistics 35, 73–101.
Kass and Raftery 1995 | Kass, R. E. and Raftery, A. E. (1995). Bayes factors. Journal of the American Statistical Association 90, 773–795.
Kenward and Roger 1997 | Kenward, M. G. and Roger, J. H. (1997). Small sample inference for fixed effects from restricted maximum likelihood. Biometrics 53, 983–997.
Koopman 1984 | Koopman, P. A. R. (1984). Confidence intervals for the ratio of two binomial proportions. Biometrics 40, 513–517.
Lange et al. 1989 | Lange, K. L., Little, R. J. A. and Taylor, J. M. G. (1989). Robust statistical modeling using the t distribution. Journal of the American Statistical Association 84, 881–896.
MacKinnon and White 1985 | MacKinnon, J. G. and White, H. (1985). Some heteroskedasticity-consistent covariance matrix estimators with improved finite sample properties. Journal of Econometrics 29, 305–325.
MacKinnon et al. 2024 | MacKinnon, J. G., Nielsen, M. Ø. and Webb, M. D. (2024). Jackknife inference with two-way clustering. arXiv:2406.08880.
Miettinen and Nurminen 1985 | Miettinen, O. and Nurminen, M. (1985). Comparative analysis of two rates. Statistics in Medicine 4, 213–226.
Müller 2013 | Müller, U. K. (2013). Risk of Bayesian inference in misspecified models, and the sandwich covariance matrix. Econometrica 81, 1805–1849.
Patterson and Thompson 1971 | Patterson, H. D. and Thompson, R. (1971). Recovery of inter-block information when block sizes are unequal. Biometrika 58, 545–554.
Rouder et al. 2009 | Rouder, J. N., Speckman, P. L., Sun, D., Morey, R. D. and Iverson, G. (2009). Bayesian t tests for accepting and rejecting the null hypothesis. Psychonomic Bulletin & Review 16, 225–237.
Rubin 1981 | Rubin, D. B. (1981). The Bayesian bootstrap. Annals of Statistics 9, 130–134.
Schuirmann 1987 | Schuirmann, D. J. (1987). A comparison of the two one-sided tests procedure and the power approach for assessing the equivalence of average bioavailability. Journal of Pharmacokinetics and Biopharmaceutics 15, 657–680.
Tango 1998 | Tango, T. (1998). Equivalence test and confidence interval for the difference in proportions for the paired-sample design. Statistics in Medicine 17, 891–908.
Wedderburn 1974 | Wedderburn, R. W. M. (1974). Quasi-likelihood functions, generalized linear models, and the Gauss–Newton method. Biometrika 61, 439–447.
White 1980 | White, H. (1980). A heteroskedasticity-consistent covariance matrix estimator and a direct test for heteroskedasticity. Econometrica 48, 817–838.
Wilson 1927 | Wilson, E. B. (1927). Probable inference, the law of succession, and statistical inference. Journal of the American Statistical Association 22, 209–212.
Wu 1986 | Wu, C. F. J. (1986). Jackknife, bootstrap and other resampling methods in regression analysis. Annals of Statistics 14, 1261–1295.
"""  # noqa: E501
REFERENCES = frozendict(line.partition(" | ")[::2] for line in _WORKS.strip().splitlines())

# By the method's name. A citation is a key of REFERENCES. Other methods go by their labels.
METHOD_PHRASES = frozendict(
    jackknife="the jackknife with an adjusted scale and degrees of freedom (Hansen 2026)",
    robust="bias-reduced sandwich standard errors (Bell and McCaffrey 2002)",
    hc0="the HC0 sandwich (White 1980)",
    hc1="the HC1 sandwich (MacKinnon and White 1985)",
    hc2="the HC2 sandwich (MacKinnon and White 1985)",
    hc3="the HC3 sandwich (MacKinnon and White 1985)",
    ols="classical least squares",
    mle="maximum likelihood with Wald intervals",
    profile="profile likelihood",
    quasi="quasi-likelihood (Wedderburn 1974)",
    firth="penalized likelihood with profile limits (Firth 1993; Heinze and Schemper 2002)",
    reml="restricted maximum likelihood (Patterson and Thompson 1971)",
    kenward_roger="a small-sample adjustment of the mixed model (Kenward and Roger 1997)",
    pairs="the percentile bootstrap (Efron 1979)",
    pairs_basic="the basic bootstrap (Efron 1979)",
    pairs_bca="the BCa bootstrap (Efron 1987)",
    residual="the residual bootstrap (Efron 1979)",
    wild="the wild bootstrap (Wu 1986; Cameron et al. 2008)",
    bootstrap_t="the bootstrap-t (Hesterberg 2015)",
    expanded="the expanded percentile bootstrap (Hesterberg 2015)",
    order_statistics="order statistics",
    t="the t interval",
    huber="M-estimation (Huber 1964)",
    bayes="the model's Bayesian posterior",
    bayes_hpd="the posterior's highest-density interval",
    bayes_t="a posterior under Student-t errors (Lange et al. 1989)",
    bayes_bootstrap="the Bayesian bootstrap (Rubin 1981)",
    bayes_robust="a sandwich posterior (Müller 2013) on the jackknife's likelihood",
    wald="the Wald interval",
    score="the score interval",
    mid_p="the mid-p interval",
    clopper_pearson="the exact binomial interval (Clopper and Pearson 1934)",
    wilson="the score interval (Wilson 1927)",
    jeffreys="the Jeffreys interval (Brown et al. 2001)",
    agresti_coull="the adjusted Wald interval (Agresti and Coull 1998)",
    blaker="a shorter exact interval (Blaker 2000)",
    miettinen_nurminen="the score interval (Miettinen and Nurminen 1985)",
    newcombe="Newcombe's hybrid score interval",
    koopman="the score interval (Koopman 1984)",
    conditional_exact="the conditional exact interval",
    garwood="the exact Poisson interval (Garwood 1936)",
    tango="the score interval for pairs (Tango 1998)",
)
TWO_WAY_METHOD_PHRASES = METHOD_PHRASES | frozendict(
    jackknife="the two-way cluster jackknife with the largest of its three standard errors "
    "(MacKinnon et al. 2024)",
    hc0="the two-way CR0 sandwich (Cameron et al. 2011)",
    hc1="the two-way CR1 sandwich (Cameron et al. 2011)",
)


def list_references(paragraph: str) -> list[str]:
    """Return the works that `paragraph` cites, in alphabetical order."""
    return [work for citation, work in REFERENCES.items() if citation in paragraph]
