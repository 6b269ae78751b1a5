# What is installed besides libraries and tools, and what goes into the tarball.

# The release of UCX that build systems should take this for.
ucx_version = 1.22.0

# $(call relative,FROM,TO), for files that must work after the prefix has moved.
relative = $(shell realpath --canonicalize-missing --no-symlinks --relative-to='$(1)' '$(2)')

pkgconfigdir   = $(libdir)/pkgconfig
pkgconfig_DATA = ucx.pc ucx-uct.pc ucx-ucs.pc ucx-cma.pc
if HAVE_RDMA
pkgconfig_DATA += ucx-ib.pc ucx-ib-mlx5.pc
endif
cmakedir    = $(libdir)/cmake/ucx
cmake_DATA  = ucx-config.cmake ucx-config-version.cmake
bin_SCRIPTS = laneway-run
CLEANFILES += $(pkgconfig_DATA) $(cmake_DATA) $(bin_SCRIPTS)

# The run path keeps a program off the system's UCX. Modules have nothing to link with.
pc_name             = $(subst -,_,$(basename $@))
pc_requires_ucx     = ucx-uct, ucx-ucs
pc_requires_ucx_uct = ucx-ucs
pc_libs_ucx         = -L$${libdir} -lucp
pc_libs_ucx_uct     = -L$${libdir} -luct
pc_libs_ucx_ucs     = -L$${libdir} -Wl,-rpath,$${libdir} -lucs -lucm

under_prefix = $(patsubst $(prefix)/%,$${prefix}/%,$(1))
fill_in = $(AM_V_GEN)sed \
    -e 's|%name%|$(basename $@)|; s|%version%|$(VERSION)|; s|%ucx_version%|$(ucx_version)|' \
    -e 's|%requires%|$(pc_requires_$(pc_name))|; s|%libs%|$(pc_libs_$(pc_name))|' \
    -e 's|%prefix%|$(prefix)|; s|%bindir%|$(call under_prefix,$(bindir))|' \
    -e 's|%libdir%|$(call under_prefix,$(libdir))|' \
    -e 's|%includedir%|$(call under_prefix,$(includedir))|' \
    -e 's|%bin_to_lib%|$(call relative,$(bindir),$(libdir))|' \
    -e 's|%lib_to_include%|$(call relative,$(libdir),$(includedir))|' $< >$@

$(pkgconfig_DATA): contrib/package/ucx.pc.in Makefile
	$(fill_in)
$(cmake_DATA): %: contrib/package/%.in Makefile
	$(fill_in)
laneway-run: contrib/package/laneway-run.in Makefile
	$(fill_in) && chmod +x $@

dist_man1_MANS += docs/man/laneway-run.1
manual = README.md NEWS.md LICENSE $(patsubst $(srcdir)/%,%, \
             $(wildcard $(addprefix $(srcdir)/docs/,*.md *.svg examples/*.[ch])))

# Runs $(1) for each $$from and $$to. Headers and the manual keep their paths, and so their links.
for_each_copy = \
    each() { \
        source=$$1 target=$$2; shift 2; \
        for file; do \
            from="$(srcdir)/$$source/$$file" to="$(DESTDIR)$$target/$$file"; $(1) || exit; \
        done; \
    }; \
    each src '$(includedir)' $(public_headers:src/%=%); \
    each . '$(docdir)' $(manual)

install-data-local:
	@$(call for_each_copy,$(MKDIR_P) "$${to%/*}" && $(INSTALL_DATA) "$$from" "$$to")

uninstall-local:
	@$(call for_each_copy,rm -f "$$to")

installcheck-local:
	'$(DESTDIR)$(bindir)/laneway-run' ucx_info -v

# Whole folders, so that a new file needs no entry here; less what a build in place leaves in them.
distributed = .ci .clang-format .clang-tidy .gitignore .shellcheckrc LICENSE autogen.sh \
              $(notdir $(wildcard $(srcdir)/*.md)) contrib docs src test
not_distributed = .deps .libs .dirstamp '*.o' '*.lo' '*.la' '*~' __pycache__ $(check_PROGRAMS)

dist-hook:
	chmod -R u+w '$(distdir)'
	tar -C '$(srcdir)' $(addprefix --exclude=,$(not_distributed)) -cf - $(distributed) | \
	    tar -C '$(distdir)' -xpf -
